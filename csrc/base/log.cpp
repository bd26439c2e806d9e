#include "base/log.h"

#include <cstdio>
#include <ctime>
#include <string>

namespace densecoll {

void log_line(int global_rank, std::string_view words) {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  tm local;
  char time[32];
  std::strftime(time, sizeof time, "%F %T", localtime_r(&now.tv_sec, &local));
  char prefix[96];
  std::snprintf(prefix, sizeof prefix, "densecoll: %s.%06ld rank %d: ", time, now.tv_nsec / 1000,
                global_rank);
  std::fputs((prefix + std::string(words) + "\n").c_str(), stderr);
}

}  // namespace densecoll
