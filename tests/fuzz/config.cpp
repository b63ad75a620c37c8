#include "input.h"
#include "tiercel/model/families/model_config.h"
#include "tiercel/model/identity.h"
#include "tiercel/model/tensors.h"

void tiercel::testing::parse(std::string_view input) {
  const ModelConfig config = read_model_config(as_file(input, "config.json").parent_path());
  TIERCEL_ASSERT(parameter_count(config) > 0 && !describe(config).empty());
}
