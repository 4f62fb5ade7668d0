# Adds rows through three mounts until the pause is over. Each round of three rows leaves a byte in
# /share/rounds-MOUNT. $sqlite is the command that runs them.
rm -f /share/rounds-* /share/stop
writers=()
for mount in mnt v4.0 v4.2; do
  until [[ -e /share/stop ]]; do
    cd /$mount
    transactions $mount 3 | eval "$sqlite" >/dev/null
    echo >>/share/rounds-$mount
    sleep 0.3
  done &
  writers+=($!)
done
pause
touch /share/stop
for writer in "${writers[@]}"; do wait "$writer"; done
rm /share/stop
