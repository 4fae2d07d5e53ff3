#!/bin/busybox sh
# The first process of an emulated arm64 system, for tests/cross. It tries the core of containers as a user without root.
# It also tries what QEMU lacks the calls for when it emulates one program: the dashboard, and noticing an unmounted folder.
if [ ! -e /moved ]; then
    /bin/busybox --install -s /bin
    # A container cannot change its root while that is the initial RAM disk.
    mkdir /new && mount -t tmpfs -o mode=755,size=8G none /new && cp -a /bin /etc /lib /usr /init /new && touch /new/moved
    exec switch_root /new /init
fi
mkdir -p /proc /sys /dev /tmp /run /var/tmp /home/user
mount -t proc none /proc && mount -t sysfs none /sys && mount -t devtmpfs none /dev
mkdir /dev/pts /dev/shm && mount -t devpts none /dev/pts
for module in /usr/modules/*; do insmod "$module"; done
chmod 666 /dev/net/tun && chmod 1777 /tmp /var/tmp
echo 'user:x:1000:1000::/home/user:/bin/sh' >/etc/passwd && echo 'user:x:1000:' >/etc/group && chown user:user /home/user
cat >/tmp/test <<'END'
set -ex
mkdir ~/app
cd ~/app
echo old | tee file ../.profile
belay sandbox create app --container .
belay exec -- sh -c 'echo new | tee file ~/.profile ~/tool'
belay exec --detach -- sleep 1000
belay ps | grep sleep
test "$(cat file ../.profile | xargs)" = 'new old'
belay diff 0 | grep tool
belay rewind --to 0 -y
test "$(belay exec -- sh -c 'cat file ~/.profile; ls ~; pidof sleep' | xargs)" = 'old old app'
belay fork app copy --from 1
test "$(belay exec copy -- cat /home/user/tool)" = new
belay sandbox create web 2>&1 | grep 'machines need Linux on x86-64, and this is aarch64'
stty rows 30 cols 100
TERM=xterm timeout 10 belay || true
belay check
END
cat >/tmp/unmount <<'END'
set -ex
mkdir /disk
mount -t tmpfs none /disk
touch /disk/a
belay sandbox create disk --folder /disk
umount /disk
! belay checkpoint disk
END
su user -c 'sh /tmp/test' && HOME=/tmp/root sh /tmp/unmount && echo "containers work on $(uname -m)"
poweroff -f
