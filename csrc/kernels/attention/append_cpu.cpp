// The CPU path of append.h.
#include "core/with_constant.h"
#include "kernels/attention/append.h"

namespace tilewright::attention {

void run_on_cpu(const Append& problem) {
  with_float_dtype(problem.layout.dtype, [&]<DType kDType>() {
    for (int sequence = 0; sequence < problem.layout.batch; ++sequence) {
      for (int index = 0; index < problem.heads(); ++index) {
        const Append::Head head = problem.head(sequence, index);
        Append::Pair pairs[kMaxDim];
        double squares = 0;
        for (int feature = 0; feature < problem.layout.dim; ++feature) {
          pairs[feature] = problem.load<kDType>(head, feature);
          squares += pairs[feature].values[0] * pairs[feature].values[0];
        }
        for (int feature = 0; feature < problem.layout.dim; ++feature)
          problem.store<kDType>(sequence, head, feature, pairs[feature], squares, problem.position(sequence));
      }
    }
  });
}

}  // namespace tilewright::attention
