// A reference to a callable, for the length of a call. A function that takes one is compiled once,
// and not for each caller. `std::function` would allocate.
#pragma once

namespace fxcast {

template <class... Args>
class Callback {
 public:
  Callback() = default;

  template <class Body>
  Callback(const Body& body)
      : body_(&body),
        call_([](const void* own, Args... args) { (*static_cast<const Body*>(own))(args...); }) {}

  explicit operator bool() const { return call_; }
  void operator()(Args... args) const { call_(body_, args...); }

 private:
  const void* body_ = nullptr;
  void (*call_)(const void*, Args...) = nullptr;
};

}  // namespace fxcast
