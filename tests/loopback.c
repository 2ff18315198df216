/* Preloaded into a server that would listen on all interfaces, this makes it listen on loopback. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>

int bind(int socket, const struct sockaddr *address, socklen_t length) {
    int (*real)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    struct sockaddr_in *v4 = (void *)address;
    struct sockaddr_in6 *v6 = (void *)address;
    if (address->sa_family == AF_INET && v4->sin_addr.s_addr == INADDR_ANY)
        inet_pton(AF_INET, "127.0.0.1", &v4->sin_addr);
    if (address->sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&v6->sin6_addr))
        inet_pton(AF_INET6, "::ffff:127.0.0.1", &v6->sin6_addr);
    return real(socket, address, length);
}
