#pragma once

#include <memory>

#include "transport/mail.h"
#include "transport/mpi/communicator.h"

namespace densecoll::mpi {

std::shared_ptr<Mail> make_mail(std::shared_ptr<const Communicator> communicator, int64_t bytes);

}  // namespace densecoll::mpi
