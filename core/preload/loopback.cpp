// Preloaded into Open MPI for a job on one machine. Its daemon listens on every interface, and has
// no setting against that, so this turns "any address" into loopback while PLAIT_LOOPBACK is set.
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

namespace {

int bind_to(int socket, const void* address, socklen_t length) {
  return int(syscall(SYS_bind, socket, address, length));
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int bind(int socket, const sockaddr* address,
                                                   socklen_t length) noexcept {
  if (length < sizeof(sockaddr_in) || !std::getenv("PLAIT_LOOPBACK")) {
    return bind_to(socket, address, length);
  }
  if (address->sa_family == AF_INET) {
    sockaddr_in own = *reinterpret_cast<const sockaddr_in*>(address);
    if (own.sin_addr.s_addr == INADDR_ANY) own.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return bind_to(socket, &own, sizeof own);
  }
  if (address->sa_family == AF_INET6 && length >= sizeof(sockaddr_in6)) {
    sockaddr_in6 own = *reinterpret_cast<const sockaddr_in6*>(address);
    if (IN6_IS_ADDR_UNSPECIFIED(&own.sin6_addr)) own.sin6_addr = in6addr_loopback;
    return bind_to(socket, &own, sizeof own);
  }
  return bind_to(socket, address, length);
}
