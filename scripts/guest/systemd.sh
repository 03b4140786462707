# For the user `systemd`, in the guest. A user manager may not move a process in from a login
# session: it asks the system manager to, over the system bus. So all three have to be real.

unit() { # NAME, then its lines
    name=$1
    shift
    printf '%s\n' '[Unit]' DefaultDependencies=no "$@" >"/run/guest/units/$name"
}

# Replace the first process with a systemd that knows only these units, and none of the host's.
become_systemd() {
    uid=$(uid_of systemd)
    mkdir /run/guest/units
    unit guest.target "Wants=dbus.service user@$uid.service"
    unit dbus.socket '[Socket]' ListenStream=/run/dbus/system_bus_socket
    unit dbus.service Requires=dbus.socket After=dbus.socket '[Service]' Type=notify \
        'ExecStart=/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile' \
        NotifyAccess=main
    unit user@.service After=dbus.service '[Service]' Type=notify User=%i Delegate=yes \
        Slice=user-%i.slice Environment=XDG_RUNTIME_DIR=/run/user/%i \
        'ExecStart=/usr/lib/systemd/systemd --user --unit=dbus.socket' \
        'ExecStartPost=+/usr/bin/touch /run/guest/systemd-ready'
    export SYSTEMD_UNIT_PATH=/run/guest/units SYSTEMD_GENERATOR_PATH=/run/guest/none
    exec /usr/lib/systemd/systemd --unit=guest.target --log-target=console
}

wait_for_systemd() {
    wait_until test -e /run/guest/systemd-ready
}
