#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>

#include "bindings.h"
#include "tiercel/store/chunk_store.h"
#include "tiercel/store/s3/settings.h"

namespace tiercel::bindings {
namespace {

/// Python's hold on a keyring, which does not keep it alive.
struct KeyringHandle {
  std::weak_ptr<S3Keyring> keyring;
};

S3Settings connect_by_botocore(const std::string& bucket, const std::string& region) {
  S3Settings settings{.keyring = std::make_shared<S3Keyring>()};
  const nb::gil_scoped_acquire gil;
  try {
    const nb::object connect = nb::module_::import_("tiercel.s3.connection").attr("connect");
    std::tie(settings.bucket_url, settings.region, settings.ca_bundle) =
        nb::cast<std::tuple<std::string, std::string, std::string>>(
            connect(bucket, region, KeyringHandle{settings.keyring}));
  } catch (const nb::python_error& error) {
    // The ranks of a job pass only the engine's errors on to each other.
    if (!error.matches(nb::module_::import_("tiercel.errors").attr("UserError"))) throw;
    throw UserError("{}", nb::str(error.value()).c_str());
  }
  return settings;
}

}  // namespace

void bind_s3(nb::module_& module) {
  set_s3_connector(connect_by_botocore);
  nb::class_<KeyringHandle>(module, "S3Keyring")
      .def("is_in_use", [](const KeyringHandle& self) { return !self.keyring.expired(); })
      .def("renew",
           [](const KeyringHandle& self, const std::string& key_id, const std::string& secret,
              const std::string& token) {
             if (const auto keyring = self.keyring.lock()) keyring->renew({key_id, secret, token});
           })
      .def("advise",
           [](const KeyringHandle& self, const std::string& advice) {
             if (const auto keyring = self.keyring.lock()) keyring->advise(advice);
           })
      .def("report_refusals_to", [](const KeyringHandle& self, int descriptor) {
        const auto keyring = self.keyring.lock();
        TIERCEL_ASSERT(keyring != nullptr);
        keyring->report_refusals_to(descriptor);
      });
  module.def(
      "check_offload_path", [](const std::string& path) { open_chunk_store({.paths = {path}}); },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace tiercel::bindings
