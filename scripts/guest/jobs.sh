# Runs in the guest, under busybox: make the users, run each job, report the status, power off.
set -eu
. /run/guest/session.sh
. /run/guest/systemd.sh
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
CGROUPS=/sys/fs/cgroup
# In the order of PORTS in machine.py.
STDOUT=$(echo /dev/vport*p1) STDERR=$(echo /dev/vport*p2) STATUS=$(echo /dev/vport*p3)

uid_of() {
    case $1 in
    root) echo 0 ;;
    delegated) echo 60101 ;;
    plain) echo 60102 ;;
    systemd) echo 60103 ;;
    esac
}

make_users() {
    : >/etc/subuid
    for user in root delegated plain systemd; do
        uid=$(uid_of $user)
        mkdir -p "/home/guest/$user" "/run/user/$uid"
        chmod 700 "/home/guest/$user" "/run/user/$uid"
        [ $user != root ] || continue
        chown "$uid:$uid" "/home/guest/$user" "/run/user/$uid"
        echo "$user:x:$uid:$uid::/home/guest/$user:/bin/sh" >>/etc/passwd
        echo "$user:x:$uid:" >>/etc/group
        echo "$user:$(((uid - 60100) * 100000)):65536" >>/etc/subuid
    done
    cp /etc/subuid /etc/subgid
}

enable_controllers() {
    sed 's/[^ ]*/+&/g' "$1/cgroup.controllers" >"$1/cgroup.subtree_control"
}

wait_until() {
    deadline=$(($(date +%s) + 240))
    while [ "$(date +%s)" -lt $deadline ]; do
        ! "$@" >/dev/null 2>&1 || return 0
        sleep 1
    done
    echo "gave up waiting for: $*"
    return 1
}

start_docker() {
    for program in "$DOCKER"/usr/bin/* "$DOCKER"/usr/sbin/* "$DOCKER"/sbin/*; do
        ln -sf "$program" /usr/local/bin/
    done
    ln -sf "$DOCKER/usr/bin/tini-static" /usr/local/bin/docker-init
    echo '{}' >/run/guest/docker.json # The host's settings are for another daemon.
    printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' \
        >/run/guest/containerd.toml
    # Docker starts no container until it has loaded its AppArmor profile.
    cp -R "$DOCKER"/etc/apparmor* /etc
    cp -R "$DOCKER/usr/share/apparmor-features" /usr/share
    mkdir $CGROUPS/docker.service # From the root cgroup, it sees no way to limit swap.
    (
        echo 0 >$CGROUPS/docker.service/cgroup.procs
        # dockerd would start this itself, but gives it only 15 seconds.
        containerd --root /var/lib/docker/containerd --config /run/guest/containerd.toml &
        wait_until test -S /run/containerd/containerd.sock
        exec dockerd --config-file /run/guest/docker.json --group root --bridge=none \
            --containerd /run/containerd/containerd.sock \
            --exec-opt native.cgroupdriver=cgroupfs \
            --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false
    ) &
    wait_until test -S /run/docker.sock
    wait_until docker version
}

# Finish what installing a foreign root's packages would have done.
finish_foreign_root() {
    ldconfig
    mkdir -p /usr/lib/python3/dist-packages
    printf '%s\n' "$CHECKOUT" "$LIBRARIES" >/usr/lib/python3/dist-packages/host.pth
}

# Set `unit` to the cgroup that holds all of a job, and `leaf` to the one in which it starts.
make_cgroup() { # USER UID
    unit=$CGROUPS/job-$count.scope leaf=$CGROUPS/job-$count.scope
    mkdir "$unit"
    [ "$1" = delegated ] || return 0
    # What systemd hands over for Delegate=yes, and then what a user manager does with it.
    leaf=$unit/shell.scope
    mkdir "$leaf"
    enable_controllers "$unit"
    (cd "$unit" && chown "$2:$2" . cgroup.procs cgroup.subtree_control cgroup.threads)
    chown -R "$2:$2" "$leaf"
}

run() { # USER NAME=VALUE... COMMAND...
    user=$1 uid=$(uid_of "$1") count=$((count + 1))
    shift
    make_cgroup "$user" "$uid"
    if [ "$user" = systemd ]; then
        set -- "DBUS_SESSION_BUS_ADDRESS=unix:path=/run/user/$uid/bus" "$@"
    fi

    # A port can be opened only once, so a program that opens /dev/stdout needs a pipe.
    out=/run/guest/stdout-$count err=/run/guest/stderr-$count
    mkfifo "$out" "$err"
    chown "$uid" "$out" "$err"
    cat "$out" >"$STDOUT" &
    relays=$!
    cat "$err" >"$STDERR" &
    relays="$relays $!"

    code=0
    (
        echo 0 >"$leaf/cgroup.procs"
        cd "$FOLDER"
        exec /usr/bin/setsid /usr/bin/setpriv --reuid "$uid" --regid "$uid" --clear-groups \
            /usr/bin/env --ignore-environment --default-signal "HOME=/home/guest/$user" \
            "USER=$user" "LOGNAME=$user" "XDG_RUNTIME_DIR=/run/user/$uid" "$@"
    ) </dev/null >"$out" 2>"$err" || code=$?
    [ "$status" != 0 ] || status=$code

    # A survivor would hold the pipes open. One that has left the cgroup gets a few seconds.
    echo 1 >"$unit/cgroup.kill"
    (sleep 10 && kill $relays) 2>/dev/null &
    watchdog=$!
    wait $relays || true
    kill $watchdog 2>/dev/null || true
}

main() {
    trap 'poweroff -f -n' EXIT
    [ -z "$SYSTEMD" ] || wait_for_systemd
    enable_controllers $CGROUPS
    [ -z "$DOCKER" ] || start_docker
    count=0 status=0
    each_job
    echo "$status" >"$STATUS"
}

hostname guest
ip link set lo up
make_users
[ "$ROOT" = / ] || finish_foreign_root
if [ -n "$SYSTEMD" ]; then
    main &
    become_systemd
fi
main
