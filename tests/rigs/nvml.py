"""A driver for the real `pynvml` to talk to, so that its own signatures and errors are used."""

import pynvml

UUID = "5c1f0a52-0000-0000-0000-000000000000"


class Driver:
    """`values` has what each call writes, or a function that gives it, or an error's number."""

    def __init__(self, **values):
        self.users = 0
        self.errors = {}
        self.values = {
            "UtilizationRates": 90,
            "MemoryInfo": 30 * 10**9,
            "ClockInfo": 1700,
            "MaxClockInfo": 1980,
            "CurrentClocksEventReasons": 0,
            "CurrentClocksThrottleReasons": 0,
            "PowerUsage": 450_000,
            "TotalEnergyConsumption": 7_000_000,
            "EnforcedPowerLimit": 700_000,
            "PowerManagementDefaultLimit": 700_000,
            **values,
        }

    def install(self, monkeypatch):
        monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", self._function)
        return self

    def _function(self, name):
        name = name.removeprefix("nvml").removeprefix("DeviceGet")
        if self.errors.get(name) == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return lambda *args: self.errors.get(name) or self._call(name, *args)

    def _call(self, name, *args):
        if name in ("InitWithFlags", "Shutdown"):
            self.users += 1 if name == "InitWithFlags" else -1
        elif not self.users:
            return pynvml.NVML_ERROR_UNINITIALIZED
        elif name == "HandleByUUID":
            return 0 if args[0].value == f"GPU-{UUID}".encode() else pynvml.NVML_ERROR_NOT_FOUND
        else:
            field = {"UtilizationRates": "gpu", "MemoryInfo": "used"}.get(name, "value")
            value = self.values[name]
            setattr(args[-1]._obj, field, value() if callable(value) else value)
        return pynvml.NVML_SUCCESS
