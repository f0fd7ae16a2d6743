//! Runs programs, and finds ports and time for them.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const PATIENCE: Duration = Duration::from_secs(120);

/// Where `scripts/install-servers` puts programs.
pub fn bin_dir() -> PathBuf {
    let var = |name| std::env::var_os(name).map(PathBuf::from);
    let cache = || var("XDG_CACHE_HOME").unwrap_or_else(|| var("HOME").expect("HOME is set").join(".cache"));
    var("MIGRATE_TOOLS").unwrap_or_else(|| cache().join("etcd-migrate")).join("bin")
}

/// A finished program.
#[derive(Debug)]
pub struct Run {
    /// -1 if a signal ended it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "wrong exit status\nstdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Asserts that one of the two streams holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let said = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(said, "{text:?} is missing\nstdout: {}\nstderr: {}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> Run {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = String::from_utf8_lossy_owned;
    Run { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// A command that none of the caller's variables can configure.
pub fn isolated(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "TMPDIR"));
    command
}

pub fn migrate() -> Command {
    let mut command = isolated(env!("CARGO_BIN_EXE_migrate"));
    command.env("DO_NOT_MOVE_BINARIES", "true").env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

/// `migrate --data-dir DIR --target-version TARGET FLAGS...`
#[track_caller]
pub fn migrate_to(dir: &Path, target: impl ToString, flags: &[&str]) -> Run {
    run(migrate().arg("--data-dir").arg(dir).arg("--target-version").arg(target.to_string()).args(flags))
}

/// Polls until `attempt` gives a value.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A loopback port that no other test, in any process, is given while this process lives.
///
/// The range lies below the kernel's ephemeral ports and apart from those that the fixtures store.
pub fn free_port() -> u16 {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};
    const BLOCK: u16 = 200;
    static CLAIMS: Mutex<Vec<(u16, UnixDatagram)>> = Mutex::new(Vec::new());
    static TAKEN: AtomicU16 = AtomicU16::new(0);

    let mut claims = CLAIMS.lock().unwrap();
    loop {
        let offset = TAKEN.fetch_add(1, Ordering::Relaxed) % BLOCK;
        if offset == 0 {
            let claim = |first| {
                let name = SocketAddr::from_abstract_name(format!("etcd-migrate-ports-{first}")).unwrap();
                UnixDatagram::bind_addr(&name).ok().map(|socket| (first, socket))
            };
            claims.push((10_000..21_000).step_by(BLOCK.into()).find_map(claim).expect("a free block of ports"));
        }
        let port = claims.last().unwrap().0 + offset;
        if std::net::TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// A server that is killed when dropped, and shows the end of its log if the test is failing.
pub struct Daemon {
    child: Child,
    log: tempfile::NamedTempFile,
}

impl Daemon {
    pub fn spawn(command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let sink = || File::options().append(true).open(log.path()).unwrap();
        let child = command.stdin(Stdio::null()).stdout(sink()).stderr(sink()).spawn();
        Self { child: child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")), log }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy_owned(std::fs::read(self.log.path()).unwrap())
    }

    /// The most memory that it has had resident so far.
    pub fn peak_megabytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let kilobytes = status.lines().find_map(|line| line.strip_circumfix("VmHWM:", "kB")).unwrap();
        kilobytes.trim().parse::<f64>().unwrap() / 1000.0
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&mut self, signal: Signal) {
        if !self.has_exited() {
            kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
        }
    }

    /// SIGTERM, and waits for the end.
    pub fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        eventually("the server to stop", || self.has_exited().then_some(()));
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().map(|line| line.chars().take(400).collect::<String>()).collect();
            eprintln!("--- end of a server's log\n{}", lines[lines.len().saturating_sub(25)..].join("\n"));
        }
    }
}
