"""The only code that knows one kind of device from another."""

from perfkit.devices.device import Device, Event, Stream, get_device

__all__ = ["Device", "Event", "Stream", "get_device"]
