// Preloaded into Open MPI for a job on one machine. Its daemon listens on every interface, and has
// no setting against that, so this turns "any address" into loopback while PLAIT_LOOPBACK is set.
// It always does so for MASTER_PORT, where PyTorch's store would listen on every interface too.
#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

namespace {

int bind_to(int socket, const void* address, socklen_t length) {
  return int(syscall(SYS_bind, socket, address, length));
}

bool is_store(in_port_t port) {
  const char* store = std::getenv("MASTER_PORT");
  return store && port != 0 && std::atoi(store) == ntohs(port);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int bind(int socket, const sockaddr* address,
                                                   socklen_t length) noexcept {
  const bool always = std::getenv("PLAIT_LOOPBACK");
  if (length >= sizeof(sockaddr_in) && address->sa_family == AF_INET) {
    sockaddr_in own = *reinterpret_cast<const sockaddr_in*>(address);
    if (own.sin_addr.s_addr == INADDR_ANY && (always || is_store(own.sin_port))) {
      own.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    }
    return bind_to(socket, &own, sizeof own);
  }
  if (length >= sizeof(sockaddr_in6) && address->sa_family == AF_INET6) {
    sockaddr_in6 own = *reinterpret_cast<const sockaddr_in6*>(address);
    if (IN6_IS_ADDR_UNSPECIFIED(&own.sin6_addr) && (always || is_store(own.sin6_port))) {
      // The store's clients come by IPv4.
      inet_pton(AF_INET6, always ? "::1" : "::ffff:127.0.0.1", &own.sin6_addr);
    }
    return bind_to(socket, &own, sizeof own);
  }
  return bind_to(socket, address, length);
}
