# Makes large/, which holds 5,000 files with names of 1 to 204 bytes.
mkdir -m 777 large
for ((i = 0; i < 5000; i++)); do
  printf -v name '%0*d' $((i % 205)) "$i"
  echo "$i" >"large/$name"
done
