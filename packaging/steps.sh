# What the package does when it is installed, upgraded and removed. Each of its scripts starts with this text.
# No step enables a service or starts one that wasn't running, and none fails the package manager.

UNITS="nodevet-hub.service nodevet.service" # hubs are upgraded before agents
SOCKET=/run/nodevet/agent.sock

say() {
    echo "nodevet: $*" >&2
}

# False in an image or a chroot. The host's /run may be mounted there, and its agent must be left alone.
systemd_runs() {
    [ -d /run/systemd/system ] && [ / -ef /proc/1/root ]
}

# True if a unit in /etc takes the place of ours, and runs another installation, such as a virtual environment.
runs_another_installation() {
    [ -f "/etc/systemd/system/$1" ] && ! grep -Eq '^ExecStart=.*/usr/(lib|bin)/nodevet' "/etc/systemd/system/$1"
}

agent_listens() {
    /usr/lib/nodevet/bin/python -c "import socket; socket.socket(socket.AF_UNIX).connect('$SOCKET')" 2>/dev/null
}

# True if an agent or a hub holds one of these locks, however it was started.
is_locked() {
    for lock; do
        if [ -e "$lock" ] && ! flock --nonblock "$lock" true; then
            return 0
        fi
    done
    return 1
}

after_install() {
    if systemd_runs; then
        systemctl daemon-reload || true
    fi
    for unit in $UNITS; do
        if runs_another_installation "$unit"; then
            say "/etc/systemd/system/$unit runs another installation; remove that file to use this package's"
        elif systemd_runs; then
            # A service loads parts of itself from the disk, so it can't go on with the new files.
            systemctl try-restart "$unit" || say "$unit did not start again; see journalctl -u $unit"
        fi
    done
    if [ -e /usr/local/bin/nodevet ] && ! [ /usr/local/bin/nodevet -ef /usr/bin/nodevet ]; then
        say "/usr/local/bin/nodevet hides this package's command; point it to /usr/bin/nodevet"
    fi
}

before_remove() {
    for unit in $UNITS; do
        if command -v systemctl >/dev/null && ! runs_another_installation "$unit"; then
            systemctl --quiet --no-reload disable "$unit" || true
            if systemd_runs; then
                systemctl stop "$unit" || true
            fi
        fi
    done
    if systemd_runs && { [ -d /run/nodevet ] || [ -d /var/lib/nodevet ] || [ -d /etc/nodevet ]; }; then
        withdraw
    fi
}

withdraw() {
    if runs_another_installation nodevet.service || agent_listens; then
        say "this node has an agent that is not this package's service, so nothing is withdrawn"
        return
    fi
    if ! /usr/bin/nodevet withdraw; then
        say "a drain or taint of ours may be left; on a host that has nodevet, run: nodevet withdraw --node NAME"
    fi
    # The last verdict would go on refusing jobs that a user's own installation guards.
    rm -f "$SOCKET" "$SOCKET.verdict"
}

# Slurm's hooks stay, also in a purge. They now pass every job, and Slurm would drain the node for a missing one.
after_remove() {
    rm -rf /usr/lib/nodevet # with any bytecode that `python -O` has added
    if systemd_runs; then
        systemctl daemon-reload || true
    fi
}

say_kept() {
    [ ! -d "$1" ] || say "$1 is kept, as another installation may use it"
}

purge() {
    if runs_another_installation nodevet.service || [ -e "$SOCKET" ] || is_locked /var/lib/nodevet/state.lock; then
        say_kept /var/lib/nodevet
    else
        rm -rf /var/lib/nodevet || true
        if systemd_runs; then
            rm -f "$SOCKET".*
        fi
    fi
    if runs_another_installation nodevet-hub.service ||
        is_locked /var/lib/nodevet-hub/hub.db.lock /run/nodevet/hub.sock.lock; then
        say_kept /var/lib/nodevet-hub
    else
        rm -rf /var/lib/nodevet-hub || true
        if systemd_runs; then
            rm -f /run/nodevet/hub.sock /run/nodevet/hub.sock.lock
        fi
    fi
}
