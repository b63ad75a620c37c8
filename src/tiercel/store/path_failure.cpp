#include "tiercel/store/path_failure.h"

#include "tiercel/core/error.h"

namespace tiercel {
namespace {

struct PathError : RunError {
  explicit PathError(const PathFailure& given) : RunError("{}", given.cause), failure(given) {}

  PathFailure failure;
};

}  // namespace

std::exception_ptr PathFailure::as_error() const {
  return std::make_exception_ptr(PathError(*this));
}

PathFailure PathFailure::of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const PathError& caught) {
    return caught.failure;
  } catch (const std::exception& caught) {
    return {.cause = caught.what()};
  }
}

}  // namespace tiercel
