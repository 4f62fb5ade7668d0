"""An NFS client for RDMA and TCP that needs no mount, as fsspec's file system for ``nfs://``."""

from . import _pandas
from ._core import NFSWarning, __version__
from ._filesystem import NFSFileSystem
from ._servers import disconnect

__all__ = ["NFSFileSystem", "NFSWarning", "__version__", "disconnect"]

_pandas.claim_scheme()
