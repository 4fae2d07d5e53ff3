python3 - "$@" <<'PYTHON'
import glob, os, sys, sysconfig

# Python may bring pip only as the wheel that new environments get.
for directory in ("/usr/share/python-wheels", os.path.join(sysconfig.get_path("stdlib"), "ensurepip/_bundled")):
    sys.path += glob.glob(directory + "/pip-*.whl")
from pip._internal.configuration import Configuration
from pip._internal.models.index import PyPI

settings = {}
if not sys.argv[1:]:
    configuration = Configuration(isolated=False)
    configuration.load()
    for key, value in configuration.items():
        settings.update(value if isinstance(value, dict) else {key: value})
urls = [value for key, value in settings.items() if key.endswith(("index-url", "find-links"))]
if not any(key.endswith(".index-url") for key in settings):
    urls.append(PyPI.simple_url)
if any("//" + PyPI.netloc in url for url in urls):
    urls.append("https://" + PyPI.file_storage_domain)
print(*urls)
PYTHON
