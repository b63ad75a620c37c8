#include "tiercel/backend/matmul_choices.h"

#include <gtest/gtest.h>

#include <array>

namespace tiercel::testing {
namespace {

TEST(MatmulChoices, AreTakenAlongToTheSameMachineAlone) {
  constexpr std::array<std::string_view, 2> kNames{"slow", "fast"};
  MatmulChoices first("one machine");
  first.choose("bf16 nt 1 2 3", kNames, [] { return size_t{1}; });
  for (const std::string machine : {"one machine", "another"}) {
    MatmulChoices next(machine);
    next.adopt(first.text());
    EXPECT_EQ(next.choose("bf16 nt 1 2 3", kNames, [] { return size_t{0}; }),
              machine == first.machine() ? 1U : 0U);
  }
}

}  // namespace
}  // namespace tiercel::testing
