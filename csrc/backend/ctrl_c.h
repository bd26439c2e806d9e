#pragma once

namespace densecoll {

// Once, as the module loads.
void listen_for_ctrl_c();
// For a call that is about to fail. Throws the signal handler's exception instead, if one is due.
void prefer_ctrl_c();

}  // namespace densecoll
