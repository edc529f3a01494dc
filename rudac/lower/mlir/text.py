# TEMPORARY
from rudac.lower.mlir.code import Code, Register, align, fma, likely, select
from rudac.lower.mlir.syntax import POINTER, ROLLED, quoted, type_name
from rudac.lower.mlir.syntax import commas as names

__all__ = ["POINTER", "ROLLED", "Code", "Register", "align", "fma", "likely", "names", "quoted", "select", "type_name"]
