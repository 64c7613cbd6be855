"""A configuration with only the page's check."""


def no_other_checks(node):
    node.save("/etc/nodevet/nodevet.toml", {"agent": {"default_checks": False, "root": node.machine.root}})
