// The one form of the logistic function that every gate is made from.
#if defined(INSPAN_SIGMOID_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INSPAN_SIGMOID_INL_H
#undef INSPAN_SIGMOID_INL_H
#else
#define INSPAN_SIGMOID_INL_H
#endif

#include "kernels/vectors-inl.h"
// After highway.h, which it needs.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
namespace inspan::kernels::HWY_NAMESPACE {

// value × sigmoid(x)
HWY_INLINE Floats times_sigmoid(Floats value, Floats x) {
    // Beyond ±80 the sigmoid is 0 or 1 anyway, and the exponential would leave the normal floats.
    const Floats decay = hn::Exp(f32, hn::Clamp(hn::Neg(x), hn::Set(f32, -80), hn::Set(f32, 80)));
    return hn::Div(value, hn::Add(hn::Set(f32, 1), decay));
}

}  // namespace inspan::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
