// qemu-user cannot run a seccomp filter. Preloaded, this pretends that the filter is in force, and marks that moment in
// qemu's trace with a call of getppid. It also keeps the trace's descriptor open.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/syscall.h>

static long (*real)(long, ...);

__attribute__((constructor)) static void find_real(void) { real = dlsym(RTLD_NEXT, "syscall"); }

long syscall(long number, long a, long b, long c, long d, long e, long f) {
  if (number == SYS_seccomp) return real(SYS_getppid) < 0;
  return number == SYS_close_range ? 0 : real(number, a, b, c, d, e, f);
}
