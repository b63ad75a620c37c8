target_sources(tiercel PRIVATE content.cpp error.cpp file.cpp folder.cpp pages.cpp thread_pool.cpp units.cpp)
target_sources(tiercel PRIVATE cgroup.cpp host.cpp interruption.cpp machine_cache.cpp outage.cpp)
target_sources(tiercel PRIVATE activity.cpp cpus.cpp ram_disk.cpp)
