"""Takes a checkpoint during a sleep, with the wall clock days behind, and reports the clocks once it runs on."""

import subprocess
import threading
import time

time.clock_settime(time.CLOCK_REALTIME, time.time() - 3 * 86400)
start = time.monotonic()
sleeper = threading.Thread(target=time.sleep, args=[5])
sleeper.start()
subprocess.run(["belay", "checkpoint"], capture_output=True)
wall, resumed = time.time(), time.monotonic() - start
sleeper.join()
with open("/root/clocks", "w") as report:
    report.write(f"{wall} {resumed} {time.monotonic() - start}\n")
