fn main() -> std::process::ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    limit_arenas();
    walrelay::cli::main()
}

/// glibc gives threads up to eight heaps a core, and each keeps the most that it ever held. The
/// threads that read files come and go over all of them: in the soak that doubled the memory.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "no safe crate offers mallopt")]
fn limit_arenas() {
    use std::ffi::c_int;

    const M_ARENA_MAX: c_int = -8;
    // SAFETY: this is its signature in <malloc.h>, and it checks both of its arguments.
    unsafe extern "C" {
        safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        mallopt(M_ARENA_MAX, cores.clamp(2, 1024) as c_int);
    }
}
