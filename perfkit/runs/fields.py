"""The types of single fields in the record, with the limits that a reader holds them to."""

from typing import Annotated, Any, Literal

from pydantic import Field, GetPydanticSchema, Strict
from pydantic_core import core_schema

# Beyond any real figure, and small enough that sums and products of them stay finite.
LARGEST_NUMBER = 1e30
LARGEST_COUNT = 1 << 53

#: pydantic's own `str` refuses a file name that is not UTF-8.
Text = Annotated[str, GetPydanticSchema(lambda *_: core_schema.is_instance_schema(str))]
Flag = Annotated[bool, Strict()]
Clock = Literal["host", "device"]

Integer = Annotated[int, Field(strict=True, ge=-LARGEST_COUNT, le=LARGEST_COUNT)]
Count = Annotated[int, Field(strict=True, ge=0, le=LARGEST_COUNT)]
Positive = Annotated[int, Field(strict=True, ge=1, le=LARGEST_COUNT)]

Real = Annotated[float, Field(strict=True, ge=-LARGEST_NUMBER, le=LARGEST_NUMBER)]
Amount = Annotated[float, Field(strict=True, ge=0, le=LARGEST_NUMBER)]
#: A whole number stays one.
Number = Annotated[Integer | Real, Field(union_mode="left_to_right")]

#: The caller's number, and a `locations.Frame`.
CallNode = tuple[Count | None, Text, Count, Text, Text, Count]

#: A list with a value for each step, or the one value that all of them have. The reader checks
#: the values as it packs them, which is faster.
Columns = Annotated[
    dict[str, Any], GetPydanticSchema(lambda *_: core_schema.is_instance_schema(dict))
]
