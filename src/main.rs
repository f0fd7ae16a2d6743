fn main() -> std::process::ExitCode {
    etcd_migrate::cli::main()
}
