//! How a mount begins and ends.

mod command;
mod fstab;
mod script;

use script::{run, run_as_root};

#[test]
fn a_background_mount_works_at_once_and_keeps_nothing_of_its_caller() {
    run(r#"
        same "$($MOUNT mnt 2>&1 7>&1)" ""
        same "$(cat mnt/file)" hello
        same "$(findmnt -rno SOURCE,FSTYPE mnt)" "$URL fuse.flitfs"
        findmnt -no OPTIONS mnt | grep ^rw,nosuid,nodev
        pid=$(daemon)
        same "$(readlink /proc/$pid/cwd)" /
        same $(ps -o sid= $pid) $pid
        kill -HUP $pid
        echo new >mnt/new
        flitfs unmount mnt/
        has_ended $pid
        is_free
        same "$(cat data/new)" new
        same "$(ls .local/state/flitfs/mounts)" ""
    "#);
}

#[test]
fn a_read_only_mount_refuses_changes() {
    run("$MOUNT mnt --read-only; fails_with 'Read-only file system' touch mnt/new");
}

#[test]
fn without_a_cache_a_change_on_the_server_shows_at_once() {
    run(r#"
        $MOUNT mnt --cache-seconds 0
        same $(stat -c %s mnt/file) 6
        echo more >>data/file
        same $(stat -c %s mnt/file) 11
    "#);
}

#[test]
fn a_mount_that_fails_names_the_cause_and_leaves_nothing() {
    run(r#"
        fails_with 'no such directory; make it' $MOUNT absent
        fails_with 'on data/file: it is not a directory' $MOUNT data/file
        fails_with "${URL}file: not a directory" ${MOUNT}file mnt
        fails_with 'on .*data: it is the directory that the server exports' $MOUNT data
        fails_with "${URL}absent: .*o such file" ${MOUNT}absent mnt
        exits 1 daemon
        $MOUNT mnt
        fails_with 'mounted there already.*flitfs unmount' $MOUNT mnt
        flitfs unmount mnt
        kill -STOP $SERVER
        fails_with 127.0.0.1 $MOUNT mnt --timeout 0.2
        is_free
    "#);
}

#[test]
#[ignore = "needs root, to be a second user and to hide files"]
fn a_machine_that_refuses_the_mount_is_told_the_cure() {
    let script = r#"
        chmod 755 . && chown nobody mnt
        MOUNT="setpriv --reuid=nobody --regid=nogroup --clear-groups $MOUNT"
        mkdir foreign
        fails_with 'a directory of your own' $MOUNT foreign
        fails_with 'install the package fuse3' env FUSERMOUNT_PATH=/nonexistent $MOUNT mnt
        fails_with 'set-user-ID root' setpriv --no-new-privs $MOUNT mnt
        install -d -o nobody data/dir
        $MOUNT mnt
        fails_with 'on another FUSE mount.*outside it' $MOUNT mnt/dir
        flitfs unmount mnt
        mount --bind /dev/null /etc/fuse.conf
        fails_with 'add the line user_allow_other' $MOUNT mnt --allow-other
        install -m 600 /dev/null private && mount --bind private /dev/fuse
        fails_with 'chmod 666 /dev/fuse' $MOUNT mnt
        mount -t tmpfs empty /dev
        fails_with 'modprobe fuse' $MOUNT mnt -- true
    "#;
    run_as_root(script);
}

#[test]
fn of_mounts_that_start_together_on_one_directory_only_one_succeeds() {
    run(r#"
        kill -STOP $SERVER
        for n in 1 2 3; do
          $MOUNT mnt 2>>said & pids+=($!)
          await pgrep -P $!
        done
        kill -CONT $SERVER
        wait "${pids[@]}" || true
        same $(grep -c 'mounted there already' said) 2
        flitfs unmount mnt
        is_free
    "#);
}

#[test]
fn interrupting_a_mount_that_is_connecting_leaves_no_process() {
    run(r#"
        kill -STOP $SERVER
        $MOUNT mnt &
        await pgrep -P $! >pid
        kill $!
        await has_ended $(cat pid)
        is_free
    "#);
}

#[test]
fn fusermount_ends_a_mount_in_the_foreground() {
    run("$MOUNT mnt --foreground & await test -e mnt/file; fusermount3 -u mnt; wait $!");
}

#[test]
fn sigterm_ends_a_mount_in_the_background() {
    run("$MOUNT mnt; pid=$(daemon); kill $pid; await has_ended $pid; is_free");
}

#[test]
fn unmount_refuses_what_is_busy_or_no_flitfs_mount() {
    run(r#"
        mkdir data/dir
        $MOUNT mnt
        for dir in data /proc mnt/dir; do fails_with 'not a flitfs mount' flitfs unmount $dir; done
        exec 3<mnt/file
        fails_with 'it is busy' flitfs unmount mnt
        same "$(cat <&3)" hello
        exec 3<&-
        flitfs unmount mnt
    "#);
}

#[test]
fn unmount_cleans_up_after_a_killed_process() {
    run(r#"
        $MOUNT mnt
        exec 3<mnt/file
        pid=$(daemon)
        kill -KILL $pid
        await has_ended $pid
        fails_with 'is gone; clean up with: flitfs unmount' $MOUNT mnt
        flitfs unmount mnt/
        is_free
        $MOUNT mnt
    "#);
}

#[test]
fn unmount_does_not_wait_for_a_socket_of_a_similar_name_that_accepts_nobody() {
    run(r#"
        $MOUNT mnt
        python3 -c 'if True:
            import signal, socket, sys
            listener, waiting = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
            listener.bind(f"\0flitfs-mount/{sys.argv[1]}/full")
            listener.listen(0)
            waiting.connect(listener.getsockname())
            open("listening", "w")
            signal.pause()' $(findmnt -rno MAJ:MIN mnt) &
        await test -e listening
        pid=$(daemon)
        kill -KILL $pid
        await has_ended $pid
        flitfs unmount mnt
        is_free
    "#);
}

#[test]
#[ignore = "needs root, for bind mounts"]
fn unmount_waits_for_the_data_unless_a_bind_mount_is_left() {
    let script = r#"
        mount --bind . . && cd "$PWD" && mount --make-shared . && mount --bind . /mnt
        fill_up
        $MOUNT mnt
        same "$(cat /mnt/mnt/file)" hello
        echo lost >>mnt/full || true
        fails_with 'could not be saved' flitfs unmount mnt

        $MOUNT mnt
        mkdir bound && mount --bind mnt bound
        flitfs unmount mnt 2>&1 | grep 'goes on, for a bind mount'
        same "$(cat bound/file)" hello
        flitfs unmount bound
        exits 1 daemon
    "#;
    run_as_root(script);
}

#[test]
fn unmount_ends_a_mount_that_another_namespace_has_a_copy_of() {
    run(r#"
        $MOUNT mnt
        unshare --user --map-root-user --mount sh -c 'touch copied; exec sleep 100' &
        await test -e copied
        flitfs unmount mnt
        exits 1 daemon
    "#);
}

#[test]
fn unmount_ends_an_idle_mount_whose_server_is_gone() {
    run(r#"
        $MOUNT mnt --cache-seconds 0
        kill -KILL $SERVER
        flitfs unmount mnt
        exits 1 daemon
    "#);
}

#[test]
fn unmount_says_why_it_waits_and_returns_when_the_data_is_safe() {
    run(&format!(
        "$MOUNT mnt
        {WRITE_WHILE_SERVER_IS_AWAY}
        kill -KILL $writer
        await has_ended $writer
        flitfs unmount mnt 2>said &
        await grep 'waiting for the server' said
        kill -CONT $SERVER
        wait $!
        same $(head -c 4 data/mapped) late"
    ));
}

#[test]
fn unmount_fails_if_data_was_lost_that_only_close_told_of() {
    run(r#"
        fill_up
        $MOUNT mnt
        echo lost >>mnt/full || true
        fails_with 'could not be saved.*too large' flitfs unmount mnt
        is_free
        grep 'could not be saved' .local/state/flitfs/mounts/*-mnt.log
    "#);
}

#[test]
fn the_log_of_a_background_mount_says_that_the_server_is_away() {
    run(r#"
        $MOUNT mnt --timeout 1
        kill -KILL $SERVER
        cat mnt/file &
        await grep 'is not responding' .local/state/flitfs/mounts/*-mnt.log
        exits 1 has_ended $!
    "#);
}

#[test]
fn a_signal_saves_open_and_mapped_files_and_later_writes_fail() {
    run(r#"
        for signal in TERM INT; do
          rm -f written go data/open; truncate -s 0 data/mapped; truncate -s 4096 data/mapped
          $MOUNT mnt --foreground & pid=$!
          await is_mounted
          python3 -c 'if True:
            import mmap, os, time
            fd = os.open("mnt/open", os.O_CREAT | os.O_WRONLY)
            os.write(fd, b"open")
            pages = mmap.mmap(os.open("mnt/mapped", os.O_RDWR), 4096)
            pages[:6] = b"mapped"
            open("written", "w")
            while not os.path.exists("go"): time.sleep(0.02)
            os.write(fd, b"late")
            os.fsync(fd)' 2>said &
          await test -e written
          kill -$signal $pid
          wait $pid
          is_free
          same $(cat data/open)$(head -c 6 data/mapped) openmapped
          touch go
          exits 1 wait $!
          grep 'not connected' said
        done
    "#);
}

#[test]
fn a_second_signal_gives_up_with_a_warning_and_leaves_no_mount() {
    run(&format!(
        "$MOUNT mnt --foreground 2>said & pid=$!
        await is_mounted
        {WRITE_WHILE_SERVER_IS_AWAY}
        kill $pid
        await is_free
        exits 1 has_ended $pid
        signal_until_ended $pid
        exits 1 wait $pid
        grep 'data may not have been saved' said"
    ));
}

#[test]
fn two_signals_at_once_give_up_no_data() {
    run(&format!(
        "env --default-signal=HUP $MOUNT mnt --foreground & pid=$!
        await is_mounted
        {WRITE_WHILE_SERVER_IS_AWAY}
        signal_twice $pid
        await is_free
        kill -CONT $SERVER
        wait $pid
        same $(head -c 4 data/mapped) late"
    ));
}

#[test]
fn after_a_command_two_signals_at_once_give_up_no_data() {
    run(&format!(
        "$MOUNT mnt -- sh -c 'until [ -e written ]; do sleep 0.02; done' 2>said & pid=$!
        await is_mounted
        {WRITE_WHILE_SERVER_IS_AWAY}
        await is_free
        signal_twice $pid
        await grep 'still saving' said
        kill -CONT $SERVER
        wait $pid
        same $(head -c 4 data/mapped) late"
    ));
}

#[test]
fn after_a_command_only_a_second_signal_gives_up_saving() {
    run(&format!(
        "$MOUNT mnt -- sh -c 'until [ -e written ]; do sleep 0.02; done' 2>said & pid=$!
        await is_mounted
        {WRITE_WHILE_SERVER_IS_AWAY}
        await is_free
        kill $pid
        await grep 'still saving' said
        signal_until_ended $pid
        exits 1 wait $pid
        grep 'data may not have been saved' said
        exits 1 daemon"
    ));
}

#[test]
fn the_end_of_a_detached_mount_leaves_its_successor_alone() {
    run(r#"
        $MOUNT mnt --foreground & pid=$!
        await is_mounted
        exec 3<mnt/file
        fusermount3 -uz mnt
        $MOUNT mnt
        kill $pid
        wait $pid
        same "$(cat mnt/file)" hello
    "#);
}

/// Stops the server, and leaves the process `$writer` with a changed page of `mnt/mapped`, and no
/// descriptor of that file.
const WRITE_WHILE_SERVER_IS_AWAY: &str = r#"
    truncate -s 4096 data/mapped
    python3 -c 'if True:
        import ctypes, mmap, os, signal, sys
        fd = os.open("mnt/mapped", os.O_RDWR)
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        size, offset = ctypes.c_size_t(4096), ctypes.c_long(0)
        page = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, offset)
        ctypes.string_at(page, 4)
        os.close(fd)
        os.kill(int(sys.argv[1]), signal.SIGSTOP)
        ctypes.memmove(page, b"late", 4)
        open("written", "w")
        signal.pause()' $SERVER & writer=$!
    await test -e written
"#;
