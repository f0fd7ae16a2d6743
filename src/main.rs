/// Rows, log entries and plugins' answers are many small allocations on several threads, which glibc is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    etcd_migrate::cli::main()
}
