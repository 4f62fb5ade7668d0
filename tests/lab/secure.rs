//! Linux beside `secure` exports, which RDMA does not reach.

use std::fs::{self, File};
use std::process::Child;
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Lab, Link, Server, User, host_script};

lab_tests! {
    fn a_secure_server_refuses_rdma_mounts_at_once_and_prints_commands_that_work() {
        let lab = Lab::take(Link::ROCE);
        let server = Server::start_with(&lab, User::Ordinary, "--secure");
        assert_rdma_is_refused(&lab, "/");
        let log = server.log();
        assert!(log.contains("--secure demands a privileged port, and RDMA has none"), "{log}");
        let commands: Vec<_> = log.lines().filter(|line| line.contains("sudo mount")).collect();
        assert_eq!(commands.len(), 2, "{log}");
        for command in commands {
            lab.run(&format!("{command}; ls /mnt; umount /mnt"));
        }
    }

    fn rdma_and_tcp_mounts_of_one_server_work_in_either_order_and_across_a_restart() {
        let lab = Lab::take(Link::ROCE);
        let top = lab.scratch().display();
        let host = lab.host_address();
        host_script(
            lab.scratch(),
            "mkdir -m 777 rdma tcp; echo \"$PWD/rdma *(rw,insecure)\n$PWD/tcp *(rw)\" >exports",
        );
        let mount = |netid| {
            format!(
                "mount --mkdir -t nfs -o vers=4.2,proto={netid},retry=0 {host}:{top}/{netid} /{netid}
                grep -q ' /{netid} .*proto={netid}' /proc/mounts; touch /{netid}/file\n"
            )
        };
        let server = ExportsServer::start(&lab);
        lab.run(&(mount("tcp") + &mount("rdma")));
        assert_rdma_is_refused(&lab, &format!("{top}/tcp"));
        lab.run(&format!("umount /tcp /rdma\n{}{}", mount("rdma"), mount("tcp")));

        let write_locked = "exec 3>>/rdma/file 4>>/tcp/file; flock 3; flock 4
            pause; stat --file-system /rdma /tcp
            pause; echo kept >&3; echo kept >&4
            exec 3>&- 4>&-; umount /rdma /tcp";
        let are_locked = format!(
            r#"await test -e {paused}
            for file in rdma/file tcp/file; do
              await grep -q "OFDLCK.* WRITE .*:$(stat -c %i $file) 0 EOF" /proc/locks
            done"#,
            paused = lab.share().join("paused").display()
        );
        let resume = || fs::remove_file(lab.share().join("paused")).unwrap();
        thread::scope(|scope| {
            let guest = scope.spawn(|| lab.run(write_locked));
            host_script(lab.scratch(), &are_locked);
            drop(server);
            let _server = ExportsServer::start(&lab);
            resume();
            host_script(lab.scratch(), &are_locked);
            resume();
            guest.join().unwrap();
        });
        assert_eq!(host_script(lab.scratch(), "cat rdma/file tcp/file"), "kept\nkept\n");
    }
}

/// `mount` would go on trying for two minutes if it took the refusal for a passing fault.
fn assert_rdma_is_refused(lab: &Lab, path: &str) {
    let host = lab.host_address();
    for version in ["vers=3,nolock,mountport=2049", "vers=4.1", "vers=4.2"] {
        let said = lab.run(&format!(
            "timeout 60 mount -t nfs -o {version},proto=rdma {host}:{path} /mnt || echo exit $?"
        ));
        let is_denied = said.contains("not permitted") || said.contains("access denied");
        assert!(
            is_denied && said.ends_with("exit 32\n"),
            "{version}: {said}"
        );
    }
}

/// Serves the scratch directory's `exports`, and stops in an orderly way when dropped.
struct ExportsServer(Child);

impl ExportsServer {
    fn start(lab: &Lab) -> Self {
        let mut command = lab.flitfs("env");
        command
            .args("serve --exports exports --state-dir state --ready-file ready".split(' '))
            .args(["--no-rpcbind", "--listen", lab.host_address()])
            .stderr(File::create(lab.scratch().join("log")).unwrap());
        let server = Self(command.spawn().unwrap());
        host_script(lab.scratch(), "await test -e ready || { cat log; false; }");
        fs::remove_file(lab.scratch().join("ready")).unwrap();
        server
    }
}

impl Drop for ExportsServer {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
        let _ = self.0.wait();
    }
}
