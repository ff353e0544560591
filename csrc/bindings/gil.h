// Giving up the GIL. An exiting interpreter ends a daemon thread that asks for it back by unwinding
// the thread's stack, and unwinding through a binding or a destructor aborts the process.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace forerun {

// For any call into Python that may wait for the GIL. A thread that is ended in it sleeps instead,
// as Python 3.14 has it do. Only C may lie between here and the wait.
template <class Call>
void sleep_if_ended(Call call) {
  try {
    call();
  } catch (...) {
    while (true) pause();
  }
}

// Lets other Python threads run. No array may be released meanwhile, since that needs the GIL.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;

  ~WithoutGil() {
    sleep_if_ended([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace forerun
