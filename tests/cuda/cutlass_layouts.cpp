// Prints where CuTe says that each value of each lane lies, as a name and then the places, lane by lane.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <string>

template <class Layout>
void show(const char* name, Layout layout, int unit = 1) {
  printf("%s", name);
  for (int lane = 0; lane < cute::size<0>(layout); ++lane) {
    for (int value = 0; value < cute::size<1>(layout); value += unit) printf(" %d", int(layout(lane, value)) / unit);
  }
  printf("\n");
}

template <class Instruction>
void show_mma(const std::string& type) {
  using Traits = cute::MMA_Traits<Instruction>;
  show((type + ".a").c_str(), typename Traits::ALayout{});
  show((type + ".b").c_str(), typename Traits::BLayout{});
  show((type + ".c").c_str(), typename Traits::CLayout{});
}

// CuTe counts a copy in bits.
template <class Instruction>
void show_load(const std::string& name) {
  using Traits = cute::Copy_Traits<Instruction>;
  show((name + ".source").c_str(), typename Traits::SrcLayout{}, 16);
  show((name + ".result").c_str(), typename Traits::DstLayout{}, 16);
}

int main() {
  show_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>("bfloat16");
  show_mma<cute::SM80_16x8x16_F32F16F16F32_TN>("float16");
  show_load<cute::SM75_U32x4_LDSM_N>("plain");
  show_load<cute::SM75_U16x8_LDSM_T>("transposed");
}
