#pragma once

// Keeps a daemon thread that is inside one of our calls from aborting the process as Python exits.
//
// Before 3.14, Python ends a thread that asks for the GIL too late by unwinding its stack. torch's
// bindings take the GIL back in a destructor, where that calls std::terminate. Such a thread sleeps
// instead until the process ends, as it would in Python 3.14.

namespace densecoll {

// Marks this thread as one that calls densecoll, and so may be blocked in it or on its futures.
void note_calling_thread();
// Installs the guard, and calls stop_using_python(). For the main thread, as Python begins to exit.
void leave_python();
// Never returns on such a thread once Python is shutting down.
void sleep_if_python_has_ended();

}  // namespace densecoll
