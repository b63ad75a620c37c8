target_sources(tiercel PRIVATE adapter.cpp key_value_cache.cpp
                               attention.cpp decoder.cpp embedding.cpp linear.cpp loss_head.cpp
                               mlp.cpp normalization.cpp owner_lookup.cpp parameters.cpp
                               residual_block.cpp rotary.cpp token_rows.cpp)
