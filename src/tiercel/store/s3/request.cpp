#include "tiercel/store/s3/request.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>

namespace tiercel {
namespace {

/// What the entity `name` stands for, or 0. S3 escapes only characters of ASCII.
char entity_letter(std::string_view name) {
  static const std::map<std::string_view, char> kNamed = {
      {"amp", '&'}, {"lt", '<'}, {"gt", '>'}, {"quot", '"'}, {"apos", '\''}};
  if (const auto named = kNamed.find(name); named != kNamed.end()) return named->second;
  if (!name.starts_with('#')) return 0;
  const bool is_hex = name.starts_with("#x");
  name.remove_prefix(is_hex ? 2 : 1);
  int8_t code = 0;
  std::from_chars(name.data(), name.data() + name.size(), code, is_hex ? 16 : 10);
  return static_cast<char>(code);
}

}  // namespace

std::string S3Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

bool S3Response::refuses_credentials() const {
  const std::string code = error_code();
  if (status == 400) return code.find("Token") != std::string::npos;
  return (status == 401 || status == 403) && code != "RequestTimeTooSkewed";
}

std::string S3Response::error_code() const {
  const std::vector<std::string_view> codes = xml_elements(body, "Code");
  const auto is_letter = [](unsigned char letter) { return std::isalnum(letter) != 0; };
  if (codes.empty() || codes[0].size() > 64 ||
      !std::all_of(codes[0].begin(), codes[0].end(), is_letter)) {
    return "";
  }
  return std::string(codes[0]);
}

std::string S3Response::problem() const {
  const std::string code = error_code();
  std::string text = status == 0 ? transport_error
                                 : fmt::format("the server answered {}{}{}", status,
                                               code.empty() ? "" : " ", code);
  return attempts > 1 ? fmt::format("{} (tried {} times)", text, attempts) : text;
}

std::future<S3Response> future_response(const std::function<void(S3Done)>& call) {
  const auto response = std::make_shared<std::promise<S3Response>>();
  std::future<S3Response> future = response->get_future();
  call([response](S3Response value) { response->set_value(std::move(value)); });
  return future;
}

std::vector<std::string_view> xml_elements(std::string_view xml, std::string_view tag) {
  const std::string opening = fmt::format("<{}>", tag);
  const std::string closing = fmt::format("</{}>", tag);
  std::vector<std::string_view> contents;
  for (size_t start = xml.find(opening); start != std::string::npos; start = xml.find(opening)) {
    xml.remove_prefix(start + opening.size());
    const size_t end = xml.find(closing);
    if (end == std::string::npos) break;
    contents.push_back(xml.substr(0, end));
  }
  return contents;
}

std::string xml_text(std::string_view xml, std::string_view tag) {
  const std::vector<std::string_view> elements = xml_elements(xml, tag);
  std::string text;
  for (std::string_view rest = elements.empty() ? "" : elements[0]; !rest.empty();) {
    const size_t end = rest.starts_with('&') ? rest.substr(0, 8).find(';') : std::string::npos;
    const char letter = end == std::string::npos ? '\0' : entity_letter(rest.substr(1, end - 1));
    text += letter == 0 ? rest[0] : letter;
    rest.remove_prefix(letter == 0 ? 1 : end + 1);
  }
  return text;
}

}  // namespace tiercel
