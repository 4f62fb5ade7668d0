# Copies each file in original/, which is named for its size, through the page cache and past it.
cp -r original buffered
mkdir direct
for path in original/*; do
  size=${path#*/}
  dd if="$path" of="direct/$size" bs=$((size ? size : 1)) count=1 iflag=direct oflag=direct status=none
done
