// PTX as a sequence of words and punctuation.
#pragma once

#include <cctype>
#include <cstring>
#include <string_view>

#include "machine.h"

class Tokens {
 public:
  size_t position = 0;

  explicit Tokens(const char* text) {
    while (*text) {
      const char* start = text;
      if (text[0] == '/' && text[1] == '/') {
        text += std::strcspn(text, "\n");
      } else if (*text == '"') {
        text += std::strcspn(text + 1, "\"") + 2;
        tokens.emplace_back(start + 1, text - 1);
      } else if (std::isspace(*text)) {
        tokens.back().ends_line |= *text++ == '\n';
      } else {
        while (size_t length = word_character(text)) text += length;
        text += text == start;
        tokens.emplace_back(start, text);
      }
    }
  }

  bool at_end() const { return position >= tokens.size(); }
  std::string_view peek() const {
    return at_end() ? throw Fault{"the PTX ends early"} : tokens[position].text;
  }

  std::string next() {
    std::string text(peek());
    position++;
    return text;
  }

  // Step over the next token if it is `text`.
  bool take(std::string_view text) { return peek() == text && ++position; }

  void expect(std::string_view text) {
    if (!take(text)) throw Fault{"expected '" + std::string(text) + "' in the PTX, got '" + next() + "'"};
  }

  void skip_past(std::string_view text) {
    while (!take(text)) position++;
  }

  void skip_line() {
    while (!tokens[position - 1].ends_line) position++;
  }

  void skip_block() {
    skip_past("{");
    for (int depth = 1; depth; position++) depth += (peek() == "{") - (peek() == "}");
  }

 private:
  struct Token {
    std::string_view text;
    bool ends_line = false;
    Token(const char* start, const char* end) : text(start, end) {}
  };

  static size_t word_character(const char* text) {
    if (text[0] == ':' && text[1] == ':') return 2;
    return std::isalnum(*text) || (*text && std::strchr("_$%.-", *text));
  }

  std::vector<Token> tokens{{nullptr, nullptr}};
};
