"""What the tests share: their base class, the devices that they may load, and their tools."""
