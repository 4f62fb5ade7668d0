//! flitfs inside the guest, on the guest's RDMA device, as the ordinary user.

use std::path::Path;
use std::process::Command;
use std::thread;

use super::{FLITFS, Lab, Mount, User};

/// The locked-memory limit that most systems give a user.
pub(crate) const USUAL_LIMIT_KIB: u32 = 8192;

impl Lab {
    /// Puts `flitfs` on the guest's path, and gives the ordinary user an empty `~/work`.
    pub(crate) fn prepare_for_verbs(&self) {
        if self.run("type -p flitfs || true").is_empty() {
            self.install(Path::new(FLITFS));
        }
        self.run("rm -rf ~user/work; install -d -o user -g user ~user/work");
    }

    /// Runs `script` as the ordinary user in `~/work`, under a locked-memory limit.
    #[track_caller]
    pub(crate) fn run_limited(&self, limit_kib: u32, script: &str) -> String {
        let script = format!("ulimit -l {limit_kib}; cd ~/work\n{script}");
        self.run_as(User::Ordinary, &script)
    }

    /// Runs `test` while sysfs shows hardware behind the guest's Soft-RoCE device.
    pub(crate) fn with_rxe_as_an_adapter(&self, test: impl FnOnce()) {
        self.run(
            "cd /sys/class/infiniband; real=$(realpath rxe0); mount -t tmpfs adapter $PWD; cd $PWD
            mkdir -p rxe0/device; ln -s $real/* rxe0",
        );
        test();
        self.run("umount /sys/class/infiniband");
    }

    /// `flitfs` itself at the host's end of the link, so that signals reach it.
    pub(crate) fn flitfs_as(&self, user: User) -> Command {
        self.flitfs(&user.prefix())
    }

    /// The software transport that the guest's device can talk to.
    pub(crate) fn transport(&self) -> &'static str {
        self.link.transport
    }

    /// The host's end of the link.
    pub(crate) fn host_address(&self) -> &'static str {
        self.link.host()
    }

    /// The guest's end of the link.
    pub(crate) fn guest_address(&self) -> &'static str {
        self.link.guest()
    }
}

/// `flitfs serve ~/work/export --rw` in the guest, on every transport that it can have.
pub(crate) struct GuestServer<'a> {
    lab: &'a Lab,
}

impl<'a> GuestServer<'a> {
    /// The usual ports are taken by the guest's nfsd.
    pub(crate) const TCP_PORT: u16 = 12049;
    pub(crate) const RDMA_PORT: u16 = 12050;

    pub(crate) fn start(lab: &'a Lab, limit_kib: u32) -> Self {
        let guest = lab.link.guest();
        let host = lab.link.host();
        let tcp_port = Self::TCP_PORT;
        let rdma_port = Self::RDMA_PORT;
        let script = format!(
            "mkdir -p export; rm -f ready
            flitfs -v serve export --rw --state-dir state --ready-file ready --listen {guest} \
                --allow {guest},{host} --port {tcp_port} --rdma-port {rdma_port} &>log &
            echo $! >pid; await test -e ready || {{ cat log; false; }}"
        );
        lab.run_limited(limit_kib, &script);
        Self { lab }
    }

    /// Has the guest's kernel mount the export through the device, over NFSv3.
    pub(crate) fn mount(&self, options: &str) -> Mount<'a> {
        let v3 = self.lab.link.v3_options();
        self.mount_with(&format!("{v3},mountport={},{options}", Self::TCP_PORT))
    }

    /// Without a `vers` in `options`, this is NFSv4.2.
    pub(crate) fn mount_with(&self, options: &str) -> Mount<'a> {
        let link = self.lab.link;
        let source = format!("{}:/", link.bracket(link.guest()));
        let options = format!("port={},{options}", Self::RDMA_PORT);
        Mount::new(self.lab, &source, &options)
    }

    pub(crate) fn url(&self, path: &str) -> String {
        self.lab.url(&format!(":{}{path}", Self::TCP_PORT))
    }

    /// Runs `script` in the exported directory itself.
    #[track_caller]
    pub(crate) fn locally(&self, script: &str) -> String {
        self.lab
            .run_as(User::Ordinary, &format!("cd ~/work/export\n{script}"))
    }

    /// All that the server has printed.
    pub(crate) fn log(&self) -> String {
        self.lab.run("cat ~user/work/log")
    }

    /// The kernel reconnects and retries, which would hide a connection that broke.
    #[track_caller]
    pub(crate) fn assert_connections(&self, count: usize) {
        assert_eq!(self.log().matches(" connected over verbs").count(), count);
    }
}

impl Drop for GuestServer<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = self.lab.try_run("tail -n 60 ~user/work/log");
            return eprintln!("---- server's log ----\n{log}");
        }
        // The server removes its ready file when it stops in good order.
        self.locally(
            "cd ..; kill $(<pid); await test ! -e ready; await test ! -e /proc/$(<pid)/fd/1",
        );
        let log = self.log();
        assert!(!log.contains("panicked"), "{log}");
    }
}
