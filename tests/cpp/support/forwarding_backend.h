#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "tiercel/backend/backend.h"

namespace tiercel::testing {

/// One call of an operation. It owns copies of the arguments, so it can be made later.
struct BackendCall {
  std::string_view operation;
  /// Those of the arguments that are present. Changing one changes what `run` passes on.
  std::vector<Tensor*> tensors;
  std::function<void()> run;
};

/// Stands before another back end, and hands each operation to `forward`, which runs it there.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::shared_ptr<Backend> inner) : inner_(std::move(inner)) {}

  int64_t workspace_bytes(const Workload& workload) const override {
    return inner_->workspace_bytes(workload);
  }
  void reserve(const Workload& workload) override { inner_->reserve(workload); }
  MatmulChoices* matmul_choices() override { return inner_->matmul_choices(); }
  std::string describe_attention(const Workload& workload) const override {
    return inner_->describe_attention(workload);
  }

#define TIERCEL_OPERATION(name, parameters, arguments)                  \
  void name parameters override {                                       \
    forward(call_of(#name, &Backend::name, std::make_tuple arguments)); \
  }
#include "tiercel/backend/operation_list.h"

 protected:
  virtual void forward(const BackendCall& call) = 0;

 private:
  template <typename Argument>
  static void add_tensors(Argument& argument, std::vector<Tensor*>& tensors) {
    if constexpr (std::is_same_v<Argument, Tensor>) {
      if (argument) tensors.push_back(&argument);
    } else if constexpr (!std::is_scalar_v<Argument>) {
      for (Tensor* tensor : argument.tensors()) add_tensors(*tensor, tensors);
    }
  }

  template <typename Method, typename Arguments>
  BackendCall call_of(std::string_view operation, Method method, const Arguments& given) {
    const auto owned = std::make_shared<Arguments>(given);
    BackendCall call{.operation = operation, .run = [this, method, owned] {
                       std::apply([&](auto&... all) { (*inner_.*method)(all...); }, *owned);
                     }};
    std::apply([&](auto&... all) { (add_tensors(all, call.tensors), ...); }, *owned);
    return call;
  }

  std::shared_ptr<Backend> inner_;
};

}  // namespace tiercel::testing
