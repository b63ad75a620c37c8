#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "support/expect_error.h"
#include "support/temp_folder.h"
#include "tiercel/device/cuda_driver.h"
#include "tiercel/device/cuda_loader.h"

namespace tiercel::testing {
namespace {

bool mentions(const std::string& text, const char* words) { return text.find(words) != text.npos; }

class Loader : public ::testing::Test {
 protected:
  void SetUp() override {
    // Its soname is the real driver's, so it now stands in for that.
    ASSERT_NE(dlopen(FAKE_DRIVER, RTLD_NOW), nullptr);
    setenv("FAKE_CUDA", "99000", 1);
    setenv("FAKE_GPUS", "9", 1);
    for (const char* name : {"TIERCEL_CUDA_MODULE", "CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS"})
      unsetenv(name);
  }
};

class BuiltModule : public Loader {
 protected:
  void SetUp() override {
    Loader::SetUp();
    if (!probe_cuda().built) GTEST_SKIP() << "the CUDA module was not built";
  }
};

TEST_F(Loader, SaysWhyThereIsNoGpu) {
  EXPECT_PRED2(mentions, ask_cuda_driver("libabsent.so").absence, "no NVIDIA driver");
  unsetenv("FAKE_GPUS");
  EXPECT_PRED2(mentions, probe_cuda().reason, "error 803: a mismatch");
  setenv("FAKE_GPUS", "", 1);
  setenv("CUDA_VISIBLE_DEVICES", "7", 1);
  EXPECT_PRED2(mentions, probe_cuda().reason, "CUDA_VISIBLE_DEVICES=\"7\"");
  setenv("FAKE_GPUS", "7", 1);
  const CudaStatus old = probe_cuda();
  EXPECT_PRED2(mentions, old.reason, "Ampere");
  EXPECT_FALSE(old.gpu_present || old.usable);
  EXPECT_THROW(open_cuda_device(0, 1, {}), UserError);
}

TEST_F(Loader, NoticesAGpuWithoutTheModule) {
  setenv("TIERCEL_CUDA_MODULE", "absent.so", 1);
  const CudaStatus status = probe_cuda();
  EXPECT_TRUE(status.gpu_present);
  EXPECT_FALSE(status.built || status.usable);
  EXPECT_EQ(status.gpu_name, "Fake 0");
  EXPECT_PRED2(mentions, status.reason, "nvcc");
}

TEST_F(Loader, NamesAMissingLibraryAndHowToGetIt) {
  setenv("TIERCEL_CUDA_MODULE", NEEDY_MODULE, 1);
  const CudaStatus status = probe_cuda();
  EXPECT_TRUE(status.built && status.gpu_present);
  EXPECT_FALSE(status.usable);
  EXPECT_TRUE(status.reason.starts_with("libcudnn.so.99 of NVIDIA's cuDNN is missing"));
  EXPECT_TRUE(
      fails_with<UserError>("pip install 'tiercel[cuda]'", [] { open_cuda_device(0, 1, {}); }));
}

TEST_F(Loader, LoadsNvrtcsBuiltinsFromBesideIt) {
  const TempFolder folder;
  const std::filesystem::path module = folder.path() / "module.so";
  const std::filesystem::path builtins = folder.path() / "libnvrtc-builtins.so.99.1";
  std::filesystem::copy_file(FAKE_MODULE, module);
  setenv("TIERCEL_CUDA_MODULE", module.c_str(), 1);
  EXPECT_PRED2(mentions, probe_cuda().reason,
               "libnvrtc-builtins.so.99.1 of NVIDIA's NVRTC is missing");

  std::ofstream(builtins) << "cut short";
  EXPECT_PRED2(mentions, probe_cuda().reason, "libnvrtc-builtins.so.99.1 could not be loaded");

  std::filesystem::remove(builtins);
  std::filesystem::copy_file(FAKE_MODULE, builtins);
  EXPECT_EQ(probe_cuda().reason, "");
  EXPECT_NE(dlopen(builtins.c_str(), RTLD_NOW | RTLD_NOLOAD), nullptr);
  const std::map<std::string, std::string> linked{{"cuBLAS", "13.1.0"}, {"NCCL", "2.28.9"}};
  EXPECT_EQ(probe_cuda().libraries, linked);
}

TEST_F(BuiltModule, LoadsWithAllItsLibrariesAndChecksTheDriversAge) {
  EXPECT_EQ(probe_cuda().reason, "");
  setenv("FAKE_CUDA", "11080", 1);
  EXPECT_PRED2(mentions, probe_cuda().reason, "only runs CUDA 11");
}

TEST_F(BuiltModule, EachRankNeedsARecentGpuOfItsOwn) {
  setenv("FAKE_GPUS", "97", 1);
  EXPECT_TRUE(fails_with<UserError>("3 ranks and shows 2", [] { open_cuda_device(0, 3, {}); }));
  EXPECT_TRUE(fails_with<UserError>("Fake 1 has", [] { open_cuda_device(1, 2, {}); }));
}

TEST_F(BuiltModule, ItsErrorsReachTheCaller) {
  EXPECT_TRUE(
      fails_with<RunError>("CUDA could not open the GPU", [] { open_cuda_device(0, 1, {}); }));
}

}  // namespace
}  // namespace tiercel::testing
