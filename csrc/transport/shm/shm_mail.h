#pragma once

#include <memory>

#include "transport/mail.h"
#include "transport/shm/member.h"

namespace densecoll::shm {

// After the member has met its peers.
std::shared_ptr<Mail> make_mail(const Member& member);

}  // namespace densecoll::shm
