target_sources(
  tiercel
  PRIVATE gradient_flow.cpp
          learning_rate.cpp
          offloaded/chunk_cache.cpp
          offloaded/fingerprints.cpp
          offloaded/offloaded_adamw.cpp
          offloaded/state_layout.cpp
          sharded_state.cpp
          weight_flow.cpp)
