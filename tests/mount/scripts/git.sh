# Clones a repository, commits to it and checks it. Git writes to files that it created read-only,
# and relies on exclusive create, link and rename.
export GIT_{AUTHOR,COMMITTER}_{NAME=Test,EMAIL=test@example.org}
git init -q -b main origin
cp -r "$PROJECT/crates/server/src" origin/
git -C origin add .
git -C origin commit -qm first
git clone -q "file://$PWD/origin" clone
cd clone
git mv src/v4 moved
echo more >>src/lib.rs
git commit -qam second
git gc -q
git fsck --strict
same "$(git status --porcelain)" ""
