// The cache of cubins on disk. An entry is a checksum followed by the cubin, and appears by a rename, so processes
// share the folder without locks. Whatever goes wrong with it costs a compile and nothing else.
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "runtime/nvrtc_compiler.h"

namespace tilewright::nvrtc {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 16;

// FNV-1a, in hexadecimal.
std::string digest(const std::string& bytes) {
  unsigned long long hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  char text[kDigestLength + 1];
  std::snprintf(text, sizeof text, "%016llx", hash);
  return text;
}

// Empty if no variable names one.
fs::path cache_folder() {
  for (const auto& [variable, below] :
       {std::pair{"TILEWRIGHT_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "tilewright"}, {"HOME", ".cache/tilewright"}}) {
    if (const char* value = std::getenv(variable); value && *value) return fs::path(value) / below;
  }
  return {};
}

// Empty if the entry is missing or damaged.
std::string read_entry(const fs::path& path, const std::string& key) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string entry = content.str(), cubin = entry.substr(std::min(kDigestLength, entry.size()));
  return entry.starts_with(digest(key + cubin)) ? cubin : "";
}

void write_entry(const fs::path& path, const std::string& key, const std::string& cubin) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  std::string temporary = path.string() + ".XXXXXX";
  const int file = mkstemp(temporary.data());
  if (file < 0) return;
  const std::string entry = digest(key + cubin) + cubin;
  const bool written = write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) || !written || std::rename(temporary.c_str(), path.c_str())) fs::remove(temporary, error);
}

}  // namespace

std::string compile_cached(const std::string& source, int capability) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return compile(source, capability);
  const std::string key = digest(compiler_identity(capability) + source);
  const fs::path path = folder / (key + ".cubin");
  std::string cubin = read_entry(path, key);
  if (cubin.empty()) write_entry(path, key, cubin = compile(source, capability));
  return cubin;
}

}  // namespace tilewright::nvrtc
