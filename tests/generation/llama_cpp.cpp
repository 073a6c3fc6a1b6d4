// Asks llama.cpp, on the CPU. Standard input holds the question, and standard output gets the answer in binary.
//   logits FILE      int32 ids -> float32 logits for each
//   tokens FILE      texts, each ended by a zero byte -> int32 ids, each list ended by -1
#include <llama.h>

#include <cstdio>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

int main(int, char** arguments) {
  const bool tokens = std::string(arguments[1]) == "tokens";
  llama_backend_init();
  ggml_backend_load_all();
  llama_model_params model_options = llama_model_default_params();
  model_options.vocab_only = tokens;
  llama_model* const model = llama_model_load_from_file(arguments[2], model_options);
  if (!model) return 1;
  const llama_vocab* const vocabulary = llama_model_get_vocab(model);

  for (std::string text; tokens && std::getline(std::cin, text, '\0');) {
    std::vector<llama_token> ids(4 * text.size() + 8);
    ids.resize(llama_tokenize(vocabulary, text.data(), text.size(), ids.data(), ids.size(), true, false));
    ids.push_back(-1);
    std::fwrite(ids.data(), sizeof ids[0], ids.size(), stdout);
  }
  if (tokens) return 0;

  llama_context_params options = llama_context_default_params();
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  options.n_threads = options.n_threads_batch = 1;
  llama_context* const context = llama_init_from_model(model, options);
  for (llama_token id; std::fread(&id, sizeof id, 1, stdin) == 1;) {
    if (!context || llama_decode(context, llama_batch_get_one(&id, 1))) return 1;
    std::fwrite(llama_get_logits_ith(context, -1), sizeof(float), llama_vocab_n_tokens(vocabulary), stdout);
  }
}
