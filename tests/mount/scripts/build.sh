# Builds a C program and its library with make, changes one source, and builds it again.
mkdir build
cd build
for n in {1..20}; do
  echo "int f$n(void) { return $n; }" >f$n.c
  echo "int f$n(void);" >>all.h
  sum+="+f$n()"
done
printf '#include <stdio.h>\n#include "all.h"\nint main(void) { printf("%%d", %s); }\n' "$sum" >main.c
printf 'main: main.o libf.a\nlibf.a: $(patsubst %%.c,%%.o,$(wildcard f*.c))\n\tar rcs $@ $?\n' >Makefile
make -s -j4
same "$(./main)" 210
make -q
echo 'int f1(void) { return 101; }' >f1.c
make -s -j4
same "$(./main)" 310
