"""A container on Azurite, Microsoft's emulator of Azure Blob Storage."""

import base64
import hmac
from urllib.parse import urlencode

from pyarrow import fs

from tests.support.servers import free_port, is_listening, running, wait_until

_ACCOUNT, _KEY = "account", b"a key for tests"


class Container:
    def __init__(self, folder, stack):
        self._port = free_port()
        command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", self._port, "--inMemoryPersistence"]
        command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        accounts = f"{_ACCOUNT}:{base64.b64encode(_KEY).decode()}"
        stack.enter_context(running(command, folder / "azurite.log", folder, AZURITE_ACCOUNTS=accounts))
        wait_until(lambda: is_listening(self._port))
        filesystem, container = fs.FileSystem.from_uri(self.uri(""))
        filesystem.create_dir(container)

    def uri(self, path, key=_KEY):
        """With a shared access signature for the whole account."""
        token = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": "2999-01-01T00:00:00Z", "sv": "2019-12-12"}
        signed = [_ACCOUNT, token["sp"], token["ss"], token["srt"], "", token["se"], "", "", token["sv"], ""]
        token["sig"] = base64.b64encode(hmac.digest(key, "\n".join(signed).encode(), "sha256"))
        return f"abfs://{_ACCOUNT}@127.0.0.1:{self._port}/container/{path}?enable_tls=false&{urlencode(token)}"
