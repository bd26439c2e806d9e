// Finds a kernel's PTX in a fat binary, and cuts it into instructions.

#include <cstring>

#include "ptx_kernel.h"

extern "C" size_t ZSTD_decompress(void* to, size_t capacity, const void* from, size_t bytes);

namespace mockgpu {
namespace {

using std::string, std::string_view;

struct FatBinary {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t bytes;
};

// The header of one image in a fat binary.
struct Image {
  static constexpr uint16_t kPtx = 1;
  static constexpr uint64_t kLz4 = 0x2000, kZstd = 0x8000;

  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t bytes;
  uint32_t compressed_bytes, unused[5];
  uint64_t flags, more_unused, plain_bytes;
};

template <class Header>
Header header_at(const char* data) {
  Header header;
  memcpy(&header, data, sizeof header);
  return header;
}

string ptx_in(const char* data) {
  const auto binary = header_at<FatBinary>(data);
  data += binary.header_bytes;
  for (const char* const end = data + binary.bytes; data < end;) {
    const auto image = header_at<Image>(data);
    const char* const payload = data + image.header_bytes;
    data = payload + image.bytes;
    if (image.kind != Image::kPtx) continue;
    if (image.flags & Image::kLz4) throw lacking("LZ4, with which older nvccs compress PTX");
    if (!(image.flags & Image::kZstd)) return payload;
    string text(image.plain_bytes, 0);
    ZSTD_decompress(text.data(), text.size(), payload, image.compressed_bytes);
    return text;
  }
  return "";
}

// A parameter reads `.param .align 8 .b8 NAME[BYTES]`.
void parse_signature(Kernel& kernel, string_view signature) {
  const auto words = split(signature, " \t\n,()[]");
  size_t offset = 0;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] == ".maxntid") kernel.most_threads = stoi(string(words[i + 1]));
    if (words[i] != ".param") continue;
    if (words[i + 1] != ".align") throw lacking("parameters that are not structures");
    offset = next_parameter(offset);
    kernel.symbols[string(words[i + 4])] = kParameters + offset;
    offset += kernel.parameter_sizes.emplace_back(stoi(string(words[i + 5])));
  }
}

void parse_body(Kernel& kernel, string_view body) {
  for (string_view line : split(body, "\n")) {
    kernel.body += line.substr(0, line.find("//"));
    kernel.body += ' ';
  }
  std::vector<string_view> statements;
  for (string_view text : split(kernel.body, ";")) {
    const auto trim = [&] {
      text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t{}")));
    };
    for (trim(); text.starts_with("$L"); trim()) {
      kernel.labels[text.substr(0, text.find(':'))] = statements.size();
      text.remove_prefix(text.find(':') + 1);
    }
    if (text.starts_with(".local") || text.starts_with(".shared")) throw lacking(text);
    if (!text.empty() && text[0] != '.') statements.push_back(text);
  }
  statements.push_back("ret");
  for (string_view text : statements) kernel.code.push_back(decode(kernel, text));
}

void parse(Kernel& kernel, string_view module) {
  const string_view declarations = module.substr(0, module.find(".entry "));
  for (size_t at = 0; (at = declarations.find(".extern .shared", at)) != module.npos; ++at) {
    const string_view declaration = module.substr(at, module.find('[', at) - at);
    kernel.symbols[string(split(declaration, " ").back())] = 0;
  }
  const string_view entry = module.substr(module.find(".entry " + kernel.name + "("));
  const size_t open = entry.find("\n{\n");
  parse_signature(kernel, entry.substr(0, open));
  parse_body(kernel, entry.substr(open, entry.find("\n}\n", open) - open));
}

}  // namespace

std::vector<string_view> split(string_view text, string_view separators) {
  std::vector<string_view> words;
  for (size_t at; (at = text.find_first_not_of(separators)) != text.npos;) {
    text.remove_prefix(at);
    words.push_back(text.substr(0, text.find_first_of(separators)));
    text.remove_prefix(words.back().size());
  }
  return words;
}

int Kernel::row(string_view word) {
  if (const auto found = rows.find(word); found != rows.end()) return found->second;
  const string text(word);
  if (word[0] == '%' && word.find('.') != word.npos) throw lacking(word);
  const int index = rows.size();
  rows[text] = index;
  if (symbols.contains(word)) {
    constants[index] = symbols[text];
  } else if (word.starts_with("0f") || word.starts_with("0d")) {
    constants[index] = stoull(text.substr(2), nullptr, 16);
  } else if (isdigit(word[0]) || word[0] == '-') {
    constants[index] = stoull(text, nullptr, 0);
  }
  return index;
}

const Kernel* find_kernel(const void* fat_binary, const char* name) {
  static auto& modules = *new std::map<const void*, string>;
  static auto& kernels = *new std::map<const char*, std::unique_ptr<Kernel>>;
  if (const auto found = kernels.find(name); found != kernels.end()) return found->second.get();
  try {
    if (!modules.contains(fat_binary)) {
      modules.emplace(fat_binary, ptx_in(static_cast<const char*>(fat_binary)));
    }
    if (modules[fat_binary].empty()) return nullptr;
    auto kernel = std::make_unique<Kernel>();
    kernel->name = name;
    parse(*kernel, modules[fat_binary]);
    return (kernels[name] = std::move(kernel)).get();
  } catch (const std::exception& error) {
    fault(error.what());
    return nullptr;
  }
}

}  // namespace mockgpu
