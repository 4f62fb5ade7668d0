//! `flitfs mount URL DIR -- COMMAND`.

use super::script::{run, run_as_root, run_with_and_without_helper};

#[test]
fn a_command_gets_the_mount_and_its_callers_input() {
    run_with_and_without_helper(
        r#"
        same "$(echo input | $MOUNT mnt -- sh -c 'cat >mnt/new; cat mnt/file')" hello
        same "$(cat data/new)" input
        is_free
        exits 1 daemon
        fails_with 'Read-only file system' $MOUNT mnt --read-only -- touch mnt/new
    "#,
    );
}

#[test]
fn the_status_is_the_commands_or_that_of_a_shell_that_cannot_run_it() {
    run_with_and_without_helper(
        r#"
        exits 7 $MOUNT mnt -- sh -c 'exit 7'
        exits 126 $MOUNT mnt -- mnt/file
        exits 127 $MOUNT mnt -- mnt/absent
        status() { python3 -c 'import subprocess, sys; print(subprocess.call(sys.argv[1:]))' "$@"; }
        for signal in 9 13 15 40; do
          same $(status $MOUNT mnt -- sh -c "kill -$signal \$\$") -$signal
        done
        is_free
    "#,
    );
}

#[test]
fn a_command_that_succeeds_is_a_failure_if_its_data_is_lost() {
    run(r#"
        fill_up
        fails_with 'could not be saved' $MOUNT mnt -- sh -c 'echo lost >>mnt/full; true'
        exits 7 $MOUNT mnt -- sh -c 'echo lost >>mnt/full; exit 7'
    "#);
}

#[test]
fn a_command_inherits_signals_limits_and_descriptors_and_no_capabilities() {
    run_with_and_without_helper(
        r#"
        ulimit -Sn 321
        exec 7</dev/null
        for signals in --default-signal '--ignore-signal=PIPE,XFSZ,HUP,INT,CHLD --block-signal=USR1'; do
          for show in 'grep -E ^(Sig[BI]|Cap[IPEA]|[UG]id) /proc/self/status' 'prlimit -n' 'ls /proc/self/fd'; do
            same "$(env $signals $MOUNT mnt -- $show)" "$(env $signals $show)"
          done
        done
    "#,
    );
}

#[test]
fn the_mount_point_may_be_the_working_directory() {
    run_with_and_without_helper(r#"same "$(cd mnt; $MOUNT . -- cat file)" hello; is_free"#);
}

#[test]
fn children_that_are_left_behind_keep_no_mount_and_lose_no_data() {
    run_with_and_without_helper(
        r#"
        mkfifo written
        $MOUNT mnt -- bash -c '
          (cd mnt; exec >new; echo saved; echo $BASHPID >../written; exec sleep 100) &
          cat written >child'
        kill $(cat child)
        is_free
        exits 1 daemon
        same "$(cat data/new)" saved
    "#,
    );
}

#[test]
fn a_signal_is_passed_on_and_the_mount_outlasts_one_to_every_process() {
    run_with_and_without_helper(
        r#"
        for whom in '$pid' '-$pid $(pgrep -P $pid)'; do
          rm -f started data/state
          setsid $MOUNT mnt -- bash -c '
            save() { trap "" TERM; sleep 0.2; echo saved >mnt/state; exit 3; }
            trap save TERM
            touch started
            while true; do sleep 0.02; done' & pid=$!
          await test -e started
          eval "kill -TERM -- $whom" || true
          exits 3 wait $pid
          same "$(cat data/state)" saved
        done
    "#,
    );
}

#[test]
fn ctrl_c_reaches_a_command_once() {
    run(r#"
        cat >count.py <<'END'
import os, signal
wanted = {signal.SIGINT, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
supervisor = os.getppid()
# While it is stopped, the supervisor cannot add a signal that would merge with the terminal's.
os.kill(supervisor, signal.SIGSTOP)
print("ready", flush=True)
signal.sigwait({signal.SIGINT})
os.kill(supervisor, signal.SIGCONT)
print("interrupted", flush=True)
print("then", signal.sigwait(wanted).name, flush=True)
END
        python3 - $MOUNT mnt -- python3 count.py <<'END'
import os, pty, signal, sys
pid, terminal = pty.fork()
if pid == 0:
    os.execvp(sys.argv[1], sys.argv[1:])
lines = os.fdopen(terminal)
assert "ready" in lines.readline()
os.write(terminal, b"\x03")
assert "interrupted" in lines.readline()
os.kill(pid, signal.SIGUSR2)
assert lines.readline() == "then SIGUSR2\n"
assert os.waitpid(pid, 0)[1] == 0
END
    "#);
}

#[test]
fn killing_either_process_leaves_no_mount() {
    run(r#"
        $MOUNT mnt -- sh -c 'echo $$ >command; exec sleep 100' &
        await test -s command
        pid=$(daemon)
        kill -KILL $!
        await has_ended $(cat command)
        await has_ended $pid
        is_free

        mkfifo go
        $MOUNT mnt -- sh -c 'touch started; cat go' 2>said &
        await test -e started
        kill -KILL $(daemon)
        echo >go
        exits 1 wait $!
        grep 'died of SIGKILL' said
        is_free
    "#);
}

#[test]
#[ignore = "needs root, to be a second user"]
fn in_a_namespace_the_mount_is_private_and_the_users_groups_count() {
    let script = r#"
        chmod 755 . && install -d -o nobody out
        install -d -m 770 -g 4242 data/team
        export FUSERMOUNT_PATH=/nonexistent
        setpriv --reuid=nobody --regid=nogroup --groups=4242 ${MOUNT}team mnt -- sh -c '
          echo new >mnt/new && echo more >>mnt/new && id -u >out/id
          until [ -e out/go ]; do sleep 0.02; done' &
        await test -s out/id
        is_free
        touch out/go
        wait $!
        same "$(stat -c '%u %s' data/team/new)" "$(cat out/id) 9"
    "#;
    run_as_root(script);
}

#[test]
#[ignore = "needs root, to be a second user"]
fn with_neither_helper_nor_namespace_the_error_says_what_to_ask_for() {
    // A process in a chroot may make no user namespace.
    let script = r#"
        chmod 755 . && mount --rbind / /mnt
        export FUSERMOUNT_PATH=/nonexistent
        fails_with 'install the package fuse3, or to allow user namespaces' \
          chroot --userspec=nobody:nogroup /mnt $MOUNT $PWD/mnt -- true
        exits 1 daemon
    "#;
    run_as_root(script);
}
