"""The kind `drive_speed`."""

from nodevet.checks.drive_speed.check import DriveSpeed as DriveSpeed
