//! `-o`, and the ways in which mount(8) runs flitfs.

use super::script::{run, run_as_root};

#[test]
fn options_are_generic_ones_or_stand_for_long_options() {
    run(r#"
        flitfs $URL mnt -o rw,transport=tcp,vers=3,cache_seconds=0,x-a.b=c,_netdev,nofail,user=ann \
          -o ro,noexec,sync,noatime,dev,suid,capture=pcap
        findmnt -no OPTIONS mnt | grep ^ro,nosuid,nodev,noexec,.*sync
        same "$(cat mnt/file)" hello
        flitfs unmount mnt
        test -s pcap
        $MOUNT mnt -v -o vers=3 -- true 2>&1 | grep 'using NFS version 3'
    "#);
}

#[test]
fn an_unknown_option_or_a_bad_value_is_named() {
    run(r#"
        fails_with "unknown mount option 'soft'" $MOUNT mnt -o ro,soft
        fails_with "unknown mount option 'ro=1'" $MOUNT mnt -o ro=1
        fails_with "invalid value '2' for '--nfs-version" $MOUNT mnt -o vers=2
        fails_with "value is required for '--capture" $MOUNT mnt -o capture
        fails_with "a command is required after '--'" $MOUNT mnt --
        is_free
    "#);
}

#[test]
fn the_spellings_of_sshfs_and_of_linux_work() {
    run(r#"
        for name in nconnect max_conns; do
          $MOUNT mnt -f -o reconnect,$name=3 &
          await test -e mnt/file
          same $(cat /proc/$!/task/*/comm | grep -c flitfs-conn) 3
          flitfs umount mnt
          wait $!
        done
    "#);
}

#[test]
#[ignore = "needs root, for mount(8)"]
fn mount_takes_both_types_from_fstab() {
    let script = r#"
        mkdir sbin && ln -s "$(command -v flitfs)" sbin/flitfs && ln -s flitfs sbin/mount.flitfs
        mount -t overlay -o "lowerdir=$PWD/sbin:/usr/sbin" sbin /usr/sbin
        chmod 755 .
        for type in fuse.flitfs flitfs; do
          echo "$URL $PWD/mnt $type transport=tcp,allow_other,_netdev,nofail,x-systemd.automount 0 0" >fstab
          mount --fstab fstab --all
          mount --fstab fstab --all
          same "$(findmnt -rno SOURCE,FSTYPE mnt)" "$URL fuse.flitfs"
          findmnt -no OPTIONS mnt | grep nosuid,nodev
          same "$(setpriv --reuid=nobody cat mnt/file)" hello
          pid=$(daemon)
          umount mnt
          await has_ended $pid
        done
        mount --fstab fstab --fake mnt
        is_free
        mount --fstab fstab -sn -o bogus mnt
        is_mounted
    "#;
    run_as_root(script);
}
