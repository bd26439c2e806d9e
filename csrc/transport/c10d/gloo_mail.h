#pragma once

#include <memory>

#include "transport/c10d/channel.h"
#include "transport/mail.h"

namespace densecoll {

std::unique_ptr<Mail> make_gloo_mail(const Channel& channel, int64_t bytes);

}  // namespace densecoll
